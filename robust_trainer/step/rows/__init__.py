"""Single rows, from the loader to their losses: which is which, which are bad, and what each costs."""
