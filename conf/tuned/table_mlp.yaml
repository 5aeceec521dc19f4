# @package model
scaling: none # The table encoder already scales each column.
