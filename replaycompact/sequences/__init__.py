"""Windows of consecutive steps as rows: `buffer` checks the steps, and `cutter` gathers them."""
