"""For those who come from verl: its command lines as recipes, and metrics under its names."""
