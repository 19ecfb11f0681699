"""Errors in the worker processes that prefetch batches."""

import multiprocessing

import pytest

from runner.data.loader import prefetch_batches
from runner.errors import UserError


def load_or_fail(error):
    if error:
        raise error


@pytest.mark.parametrize(("error_class", "message"), [(UserError, "^damaged$"), (ValueError, "(?s)worker.*damaged")])
def test_an_error_in_a_worker_is_raised_and_stops_the_workers(error_class, message):
    existing_children = set(multiprocessing.active_children())
    keys = [None, None, error_class("damaged"), None]
    with pytest.raises(error_class, match=message), prefetch_batches(load_or_fail, keys, worker_count=1) as batches:
        list(batches)
    assert set(multiprocessing.active_children()) <= existing_children
