"""Time and memory, as ratios taken side by side."""
