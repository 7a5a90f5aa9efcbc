"""What everything else stands on: checks, devices, nested fields, input and versions."""
