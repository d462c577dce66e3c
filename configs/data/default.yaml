path: null  # a file, folder, glob or Hub data set; null reads Python's standard library
val_path: null  # held-out data of its own, in place of val_fraction; or several, as {NAME: PATH}
max_tokens: null  # reads no further than this, such as 10e9
format: null  # text, jsonl, csv, parquet, arrow or megatron; null goes by each file's name
text_field: null  # the column that holds the text; null finds it
encoding: null  # null detects it

# These choose within a Hub data set, and the splits within a folder too.
subset: null
split: null  # such as train[:10%]
val_split: null  # the held-out one, in place of val_fraction
files: null  # a glob
revision: null

# In place of path: data.sources.NAME.path=... data.sources.NAME.weight=...
sources: {}

# bytes, or a Hugging Face tokenizer: a Hub name, a folder or a tokenizer.json
tokenizer: null  # null: that of model.pretrained, or else bytes
pack: null  # whole documents in a row, each attending to itself; null: if there are conversations
fill: null  # tokens, beyond which a packed row takes no further document; null fills it
chat_template: null  # a Jinja file, or "default"; null: the tokenizer's own, if it has one
special_tokens: null  # what <|im_end|> in the data is: text or tokens; null: text in messages only
workers: null  # processes that tokenize; null: one a core
val_fraction: null  # null holds out the last 1%, and at least one row
cache_dir: null  # null: ~/.cache/fp8train
