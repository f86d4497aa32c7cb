# A small GPT-2 from transformers, with random weights, on sequences of 8 to 128 tokens.
model:
  class_path: transformers.GPT2LMHeadModel
  init_args:
    config:
      class_path: transformers.GPT2Config
      init_args:
        {vocab_size: 512, n_positions: 128, n_embd: 256, n_layer: 4, n_head: 4, bos_token_id: 0, eos_token_id: 0}
data:
  class_path: pieces.py:sequences
  init_args: {count: 4096, shortest: 8, longest: 128, vocabulary: 512}
  batch_size: 8
  collate_fn: pieces.py:collate_sequences
  pad: {multiple: 32}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 3e-4}
clip_grad_norm: 1.0
precision: bf16
steps: 120
