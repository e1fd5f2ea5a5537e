"""Finding the change that broke or fixed something."""
