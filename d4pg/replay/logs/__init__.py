"""Reading logs of a plant under another controller: CSV files and Minari datasets."""
