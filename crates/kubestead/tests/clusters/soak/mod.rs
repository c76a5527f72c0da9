mod kills;
mod upstream;
