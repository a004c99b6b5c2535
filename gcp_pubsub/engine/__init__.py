"""Order, retries, batching, repeats, leases and draining, over any transport."""
