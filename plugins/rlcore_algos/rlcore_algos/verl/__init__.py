"""Translates verl's command lines into rlcore recipes."""
