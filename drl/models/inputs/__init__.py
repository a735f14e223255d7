"""From a user's log to the tensors that the networks take, and back."""
