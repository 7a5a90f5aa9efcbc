"""The data that comparisons work on, and the baselines and peers that they are measured against."""
