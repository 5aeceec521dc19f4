name: original
partition: block # block, stride or both. both doubles the number of members.
folds: 5
