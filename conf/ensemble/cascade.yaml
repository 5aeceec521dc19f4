defaults:
  - original
  - /model@second_model: null # The second-stage architecture. null reuses `model`.
  - _self_

name: cascade
depth: 1 # The number of oversampling rounds. Each adds a stage.
oversample: bad # bad: rows on bad paths. random: the same number of random rows, as a control.
source: null # The directory of an earlier run, whose finished stages are reused.
