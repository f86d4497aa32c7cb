# Fine-tune DistilGPT2 on paragraphs of Python's language reference. Their lengths vary, so `pad`
# rounds each batch up to a multiple of 32 tokens, and at most four graphs cover them all.
# Needs: pip install transformers. The first run downloads the model.
model:
  class_path: transformers.AutoModelForCausalLM.from_pretrained
  init_args: {pretrained_model_name_or_path: &name distilbert/distilgpt2, use_cache: false}
data: &data
  class_path: finetune.py:paragraphs
  init_args: {tokenizer: *name, longest: 128}
  batch_size: 8
  shuffle: true
  drop_last: true
  pad: {multiple: 32}
validate:
  data:
    <<: *data
    init_args: {tokenizer: *name, longest: 128, held_out: true}
    shuffle: false
  every: 100
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 5e-5}
scheduler:
  class_path: transformers.get_cosine_schedule_with_warmup
  init_args: {num_warmup_steps: 50, num_training_steps: &steps 1_000}
clip_grad_norm: 1.0
precision: bf16
steps: *steps
