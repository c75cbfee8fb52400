"""Holds the reward managers for judges, reward models, combined rewards and verl's data sets."""
