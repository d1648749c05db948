"""Speed and memory, as ratios measured side by side in one run. Each `bench_*.py` has a `main()` that prints."""
