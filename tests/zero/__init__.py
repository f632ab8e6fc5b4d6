"""DeepSpeed's checkpoints, judged by the real engine."""
