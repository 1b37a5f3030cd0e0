"""From a recipe to the stages that carry it out. Nothing here runs a sample."""
