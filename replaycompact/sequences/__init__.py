"""Windows of consecutive steps as rows: `buffer`, in front of it `cutter`, and its kernels."""
