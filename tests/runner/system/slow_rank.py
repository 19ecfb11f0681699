"""`python -m runner` under torchrun, where rank 1 builds its data for longer than a collective may take."""

import os
import time
from datetime import timedelta

from torch.distributed import distributed_c10d

from runner import cli
from runner.system import ranks
from runner.train import experiment

TIMEOUT_SECONDS = 5
build_data = experiment.build_data


def build_data_slowly(*arguments):
    time.sleep(TIMEOUT_SECONDS + 2 if os.environ["RANK"] == "1" else 0)
    return build_data(*arguments)


ranks.DEFAULT_GROUP_TIMEOUT = distributed_c10d.default_pg_timeout = timedelta(seconds=TIMEOUT_SECONDS)
experiment.build_data = build_data_slowly
cli.main()
