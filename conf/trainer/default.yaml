# Add any argument of Lightning's Trainer, as in +trainer.gradient_clip_val=1.
accelerator: auto
devices: 1
precision: auto # auto: bfloat16 if the hardware supports it and the network is large enough.
compile: false # Use torch.compile. auto: only for long convolutional fits on a GPU.
max_epochs: null # null uses model.recipe.
watch_test: false # Record the test error after each epoch. It is never used for model selection.
