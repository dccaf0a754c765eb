"""Run an agent over many rows: resumably, in isolation, on one machine or on Ray."""

from ferrule.batch.batch import Batch
from ferrule.batch.breaker import BatchStoppedError
from ferrule.batch.records import Record, Summary
from ferrule.batch.settings import Settings

__all__ = ["Batch", "BatchStoppedError", "Record", "Settings", "Summary"]
