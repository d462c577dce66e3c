name: next_token  # the cross-entropy of each next token
