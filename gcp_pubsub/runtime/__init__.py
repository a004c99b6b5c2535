"""Running on one event loop: owned tasks, waiting, failures, signals and telemetry. It knows no broker."""
