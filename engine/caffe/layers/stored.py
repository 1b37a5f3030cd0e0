"""The base of the built-in layers that batch the samples of a source."""

from headrace import Pipeline
from headrace.caffe.layer import Blobs
from headrace.caffe.layers.feed import Feed
from headrace.caffe.layers.prefetching import BasePrefetchingDataLayer


class StoredDataLayer(BasePrefetchingDataLayer):
    """`data_layer_setup` shapes the tops, and makes `_samples`: this rank's, without end."""

    _samples: Pipeline

    def _new_feed(self, top: Blobs) -> Feed:
        return Feed(self._title, self._pipeline(top))

    def _pipeline(self, top: Blobs) -> Pipeline:
        if type(self).load_batch is not BasePrefetchingDataLayer.load_batch:
            raise self._error(
                "a built-in layer never calls load_batch. Override forward, or subclass "
                "BasePrefetchingDataLayer."
            )
        return self._samples.batch(top[0].shape[0]).prefetch(self.prefetch).to_device(self.device)

    def _in_turn(self, samples: Pipeline) -> Pipeline:
        """One rule for every type and phase, so that layers side by side keep their rows paired."""
        return samples.shard(self.rank, self.world_size)
