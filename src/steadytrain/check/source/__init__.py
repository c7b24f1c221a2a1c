"""`steadytrain check --source`: find faults by reading, and mend those that are recognised for certain."""
