"""User-drawn masks, regions and marks, in the formats that annotation tools export."""
