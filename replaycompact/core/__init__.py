"""What every kind of buffer does alike: taking steps, serving batches, saving, compiled calls."""
