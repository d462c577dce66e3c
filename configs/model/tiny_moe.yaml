# A small mixture of experts. A token meets about as many parameters as in tiny.
defaults:
  - tiny
  - _self_

experts: 8
experts_per_token: 2
expert_width: 128
