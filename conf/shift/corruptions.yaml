name: corruptions
rows: 500 # The number of test rows per corruption and severity.
