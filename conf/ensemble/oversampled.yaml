defaults:
  - cascade

name: oversampled
