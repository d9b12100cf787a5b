"""The records of a report, and their JSON form."""
