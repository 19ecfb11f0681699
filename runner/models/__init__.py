"""Models. Each maps a batch of inputs to logits, and its attribute `accepts` names its kind of data."""
