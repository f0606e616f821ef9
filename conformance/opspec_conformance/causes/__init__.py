"""The known ways to get an op wrong, each with an id and a model of its results."""
