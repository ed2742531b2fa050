"""One optimizer step: planning its passes, running them, and measuring the result."""
