"""Reading a chart: which steps are shown, their exact values, and where the next spike is."""
