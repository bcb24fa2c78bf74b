"""Plan files, and the choice of a plan from the token count."""
