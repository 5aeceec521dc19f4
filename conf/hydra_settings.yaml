# @package _global_
# Hydra writes no files for a single run. Surefoot creates the run directory after validating the input.
defaults:
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${run_dir}
    subdir: ${hydra.job.num}
  callbacks:
    sweep:
      _target_: surefoot.experiment.sweep.SweepCallback
  job:
    chdir: false
  help:
    app_name: surefoot
    template: |
      Train a network, analyze its cluster paths, calibrate it and write a report.

        python run.py [OVERRIDE ...]         or: surefoot train [OVERRIDE ...]
        python run.py dataset=mnist regularizer=dropout seed=1
        python run.py -m activation=relu,stochastic seed=0,1,2

      Config groups, selected with GROUP=CHOICE:

      $APP_CONFIG_GROUPS
      Settings, overridden with KEY=VALUE or GROUP.KEY=VALUE:

      $CONFIG
