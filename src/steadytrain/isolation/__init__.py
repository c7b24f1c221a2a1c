"""Run a script so that nothing it writes or uploads is kept. Only the standard library is imported here."""
