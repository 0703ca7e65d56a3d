"""Reading what earlier releases stored. Only these modules know the old formats."""
