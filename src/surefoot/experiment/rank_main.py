"""The entry point that torchrun starts for each rank.

Its only argument is the path of a JSON file that contains the job's `RunConfig`.
"""

import sys
from pathlib import Path

from surefoot.config.schema import RunConfig
from surefoot.errors import exit_on_error
from surefoot.experiment.process import configure_output, freeze_imported_objects
from surefoot.io.atomic import read_json

if __name__ == "__main__":
    with freeze_imported_objects():
        from surefoot.experiment.ranks import run_on_devices
    configure_output()
    with exit_on_error():
        config = RunConfig.model_validate(read_json(Path(sys.argv[1])))
        run_on_devices(config)
