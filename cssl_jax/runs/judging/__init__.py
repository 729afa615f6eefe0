"""How good a run's encoders are: their scores, and the guard's verdicts."""
