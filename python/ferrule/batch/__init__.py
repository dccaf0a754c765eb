"""Run an agent over many rows: resumably, in isolation, on one machine or on Ray."""

from ferrule.batch._batch import Batch
from ferrule.batch._breaker import BatchStoppedError
from ferrule.batch._records import Record, Summary

__all__ = ["Batch", "BatchStoppedError", "Record", "Summary"]
