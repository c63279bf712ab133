"""`driftwise serve`: one adapter behind HTTP, with a stream for each camera.

A request goes from `routes` or `inference_protocol` into the queue of `batcher`, whose thread hands it to `service`.
Between batches, `saver` starts the writes into `state_folder` that are due.
"""
