"""What the frameworks' Devices share: queued calls, buckets, sampler inputs and combinations."""
