"""The Cluster: calls, the ready queue, placement, batching and retries."""
