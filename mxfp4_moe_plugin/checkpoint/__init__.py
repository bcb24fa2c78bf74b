"""Which scheme a checkpoint has, and checked loading of its tensors. Knows of no engine."""
