defaults:
  - override /model@_global_.model: transfer

_target_: surefoot.data.image_folder.ImageFolder
name: image_folder
kind: images
task: classification
path: ??? # A directory with one subdirectory per class.
test_path: null
id: null # id=path stores the file paths in the model, for explanations.
image_size: ${oc.select:model.backbone.image_size,32}
memory: 256 # Stream the images from disk if their decoded pixels exceed this many megabytes.
workers: null # Decoding threads for streaming. null: half of torch's thread count, up to 8.
validation: 0.1
calibration: 0.1
test: 0.2
keep: 1.0
split_seed: 0
