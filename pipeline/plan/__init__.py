"""From a recipe to units: the steps that move no weights."""
