__version__ = "0.1.0"

from trainlib.data.mix import Mix
from trainlib.shards.dataset import Shards
from trainlib.shards.writing import write_shards

__all__ = ["Mix", "Shards", "write_shards"]
