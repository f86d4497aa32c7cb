"""Styled lines, plots and the widget that shows them."""
