"""A user's function is called once on a stand-in for its table, which writes down what is done to it."""
